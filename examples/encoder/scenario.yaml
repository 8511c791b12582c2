# pip install ./examples/encoder && dpvger simulate examples/encoder/scenario.yaml
name: thumbnails
plugins: [thumbnail]
data: {source: mnist, labels: [0, 1, 2]}
encoder: {kind: thumbnail, side: 7}
privacy: {epsilon: 1, delta: 1e-6}
rounds: 1
sites: [north, south]
classifier: {hidden: [32], steps: 100}
