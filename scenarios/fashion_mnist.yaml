# The three hospitals again, on harder pictures: two new kinds of clothing in each round.
name: fashion_mnist
data:
  source: fashion_mnist
  labels: {t_shirt: 0, trousers: 1, pullover: 2, dress: 3, coat: 4, sandal: 5, shirt: 6, sneaker: 7, bag: 8, boot: 9}
encoder: gradients
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds:
  - labels: [t_shirt, trousers]
  - labels: [pullover, dress]
  - labels: [coat, sandal]
  - labels: [shirt, sneaker]
  - labels: [bag, boot]
sites:
  - {name: north, share: 0.5}
  - {name: harbour, share: 0.3, retention: 2, release_every: 2}
  - {name: valley, share: 0.2, offline: [3]}
