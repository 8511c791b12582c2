# Three hospitals meet two new diagnoses in each round. Handwritten digits stand in for the diagnoses.
name: three_hospitals
seed: 0
data: {source: mnist}
encoder: gradients
generator: gaussian
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds:
  - labels: [0, 1]
  - labels: [2, 3]
  - labels: [4, 5]
  - labels: [6, 7]
  - labels: [8, 9]
sites:
  - {name: north, share: 0.5}
  - {name: harbour, share: 0.3, retention: 2, release_every: 2}
  - {name: valley, share: 0.2, offline: [3]}
