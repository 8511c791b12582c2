# The server's own settings. Restart it after a change.
listen: 127.0.0.1:9092
study: study.yaml
folder: .
certificate: server.crt
key: server.key
