# Public, and the same for the server and every site.
name: wards
data:
  labels: [home, readmitted]
  label: outcome
  patient: patient
  columns:
    age: {min: 0.0, max: 100.0}
    sex:
      values:
        F: [F]
        M: [M]
encoder: {kind: curves}
start: '2130-01-01T00:00:00+00:00'
period: 1 hour
aggregation: {kind: secure, colluders: 1, every: 2}
