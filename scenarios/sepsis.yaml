# Whether a patient in intensive care will develop sepsis, from the first six hours. The sites are two real
# hospitals. Most laboratory values are missing, and that a test was ordered says much. The file has no dates.
name: sepsis
data:
  source: sepsis
  label: sepsis
  labels: {no_sepsis: [0], sepsis: [1]}
  patient: patient
  site_column: hospital
  test_share: 0.25
  columns:
    Age: {min: 18, max: 100}
    HR: {min: 40, max: 150}  # heart rate
    O2Sat: {min: 85, max: 100}
    Temp: {min: 34, max: 40}
    MAP: {min: 45, max: 130}  # mean arterial pressure
    Resp: {min: 6, max: 40}  # breaths a minute
    FiO2: {min: 0.21, max: 1}
    pH: {min: 7.1, max: 7.6}
    PaCO2: {min: 20, max: 80}
    Hgb: {min: 6, max: 17}
    BUN: {min: 3, max: 150, scale: log}
    Creatinine: {min: 0.3, max: 12, scale: log}
    Glucose: {min: 50, max: 400, scale: log}
    Lactate: {min: 0.5, max: 15, scale: log}
    Bilirubin_total: {min: 0.2, max: 30, scale: log}
    WBC: {min: 1, max: 60, scale: log}
    Platelets: {min: 20, max: 800, scale: log}
    Gender: {values: [0, 1]}
    Unit1: {values: [0, 1]}  # 1 is a medical unit, and 0 a surgical one
encoder: curves
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds: 1
sites:
  - {name: hospital_a, values: [A]}
  - {name: hospital_b, values: [B]}
