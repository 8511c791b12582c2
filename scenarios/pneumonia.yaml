# Pneumonia in children's chest X-rays (PneumoniaMNIST: 4,708 images of 28 x 28), dealt to three sites.
# Each site releases once: with so few images, every further release costs accuracy.
name: pneumonia
data:
  source: pneumoniamnist
  labels: {normal: [0], pneumonia: [1]}
encoder: gradients
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds: 1
sites: 3
