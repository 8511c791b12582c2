# This site's own decisions. Restart its client after a change.
privacy: {epsilon: 1000, delta: 1.0e-06}
settle: 0 s
poll: 0.05 s
name: north
server: 127.0.0.1:1
retention: 2
study: study.yaml
folder: .
certificate: server.crt
key: site.key
