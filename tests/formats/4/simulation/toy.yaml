name: toy
data:
  source: toy.npz
  labels:
  - 0
  - 1
  - 2
  - 3
encoder: pixels
privacy:
  epsilon: 4.0
  delta: 1.0e-06
rounds:
- labels:
  - 0
  - 1
- labels:
  - 2
- labels:
  - 3
sites:
- name: north
  share: 0.5
- name: harbour
  share: 0.3
  retention: 2
  release_every: 2
- name: valley
  share: 0.2
  offline:
  - 2
classifier:
  hidden:
  - 16
  steps: 60
