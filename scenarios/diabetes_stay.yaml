# Length of stay in days, from 101,766 stays at 130 US hospitals. Each patient gives their earliest stay.
# Tests, drugs and diagnoses are counted over the whole stay, so the model compares stays of like patients,
# and cannot forecast one at admission. The file names no hospitals or dates: sites and rounds are drawn by lot.
name: diabetes_stay
data:
  source: diabetes
  outcome: {kind: number, column: time_in_hospital, min: 1, max: 14, integer: true}
  patient: patient_nbr
  order: encounter_id
  test_share: 0.2
  missing: ["?", ""]
  columns:
    age:
      min: 0
      max: 100
      typical: 65
      codes: {
        "[0-10)": 5, "[10-20)": 15, "[20-30)": 25, "[30-40)": 35, "[40-50)": 45,
        "[50-60)": 55, "[60-70)": 65, "[70-80)": 75, "[80-90)": 85, "[90-100)": 95,
      }
    admission_type_id: {values: {emergency: [1, 7], urgent: [2], elective: [3]}, other: true}
    number_inpatient: {min: 0, max: 5, typical: 0, integer: true}
    num_lab_procedures: {min: 0, max: 100, typical: 40, integer: true}
    num_procedures: {min: 0, max: 6, typical: 1, integer: true}
    num_medications: {min: 0, max: 60, typical: 15, integer: true}
    number_diagnoses: {min: 1, max: 16, typical: 7, integer: true}
    insulin: {values: ["No", Down, Steady, Up]}
encoder: curves
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds: 3
sites: 3
