# pip install ./examples/generator && dpvger simulate examples/generator/scenario.yaml
name: spheres
plugins: [spheres]
data: {source: mnist, labels: [0, 1, 2]}
encoder: dct
generator: {kind: spheres, count_share: 0.2}
privacy: {epsilon: 1, delta: 1e-6}
rounds: 1
sites: [north, south]
classifier: {hidden: [32], steps: 100}
