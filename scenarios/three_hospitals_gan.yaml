# The three hospitals with the paper's generator: a DP-GAN per label on raw pixels.
# One record in a hundred is set aside as public data. It warms the GANs up, and is not protected.
name: three_hospitals_gan
seed: 0
data: {source: mnist, public_share: 0.01}
encoder: pixels
generator: dp-gan
privacy: {epsilon: 4.0, delta: 1.0e-6}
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
