# In this folder: python features.py && dpvger simulate scenario.yaml
name: features
data: {source: features.npz, label: label, labels: [0, 1]}
encoder: {kind: vectors, length: 16, bound: 5}
privacy: {epsilon: 1, delta: 1e-6}
rounds: 1
sites: [north, south]
