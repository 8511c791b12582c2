# Coronary disease at four real hospitals, each with its own file. 920 patients are few: scores swing
# from run to run, and the test set is too small to trust. There is one round because each further release
# would add as much noise again. docs/results/tables.md has the figures.
name: heart_disease
data:
  header: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  label: num
  labels: {healthy: [0], disease: [1, 2, 3, 4]}
  missing: ["?"]
  columns:  # slope, ca and thal are left out: they come from tests that many patients did not have.
    age: {min: 25, max: 80, typical: 55}
    sex: {values: {female: [0], male: [1]}}
    cp: {values: {typical_angina: [1], atypical_angina: [2], other_pain: [3], no_pain: [4]}}
    trestbps: {min: 80, max: 200, typical: 130, missing: [0]}  # resting blood pressure
    chol: {min: 100, max: 500, typical: 240, missing: [0]}
    thalach: {min: 60, max: 210, typical: 140}  # highest heart rate under exercise
    exang: {values: [0, 1]}  # angina under exercise
    oldpeak: {min: -1, max: 5, typical: 1}  # ST depression under exercise
encoder: table
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds: 1
sites:
  - {name: cleveland, source: heart_disease/cleveland}
  - {name: budapest, source: heart_disease/hungarian}
  - {name: switzerland, source: heart_disease/switzerland}
  - {name: long_beach, source: heart_disease/va}
