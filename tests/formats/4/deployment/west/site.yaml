# This site's own decisions. Restart its client after a change.
name: west
server: 127.0.0.1:9092
privacy: {epsilon: 100.0, delta: 1.0e-06}
retention: 1
generator: gaussian
study: study.yaml
folder: .
certificate: server.crt
key: site.key
settle: 0 s
poll: 0.05 s
