# Eight kinds of blood cell in stained smears (BloodMNIST: colour, 28 x 28). Three laboratories meet two in each round.
name: blood_cells
data:
  source: bloodmnist
  labels:
    basophil: 0
    eosinophil: 1
    erythroblast: 2
    immature_granulocyte: 3
    lymphocyte: 4
    monocyte: 5
    neutrophil: 6
    platelet: 7
encoder: colour
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds:
  - labels: [neutrophil, lymphocyte]
  - labels: [monocyte, eosinophil]
  - labels: [platelet, basophil]
  - labels: [erythroblast, immature_granulocyte]
sites: 3
