# Readmission within 30 days, from 101,766 stays at 130 US hospitals. The guarantee is per patient, so each
# gives one stay, the first. The file names no hospitals or dates: sites and rounds are drawn by lot.
name: diabetes
data:
  source: diabetes
  label: readmitted
  labels: {later_or_never: [">30", "NO"], within_30_days: ["<30"]}
  patient: patient_nbr
  test_share: 0.2
  missing: ["?", ""]
  drop:
    discharge_disposition_id: [11, 13, 14, 19, 20, 21]  # died, or went to a hospice
  columns:
    age:
      min: 0
      max: 100
      typical: 65
      codes: {
        "[0-10)": 5, "[10-20)": 15, "[20-30)": 25, "[30-40)": 35, "[40-50)": 45,
        "[50-60)": 55, "[60-70)": 65, "[70-80)": 75, "[80-90)": 85, "[90-100)": 95,
      }
    time_in_hospital: {min: 1, max: 14, typical: 4}
    num_lab_procedures: {min: 0, max: 100, typical: 40}
    num_medications: {min: 0, max: 40, typical: 15}
    number_diagnoses: {min: 1, max: 16, typical: 7}
    number_inpatient: {min: 0, max: 5, typical: 0}
    number_emergency: {min: 0, max: 5, typical: 0}
    number_outpatient: {min: 0, max: 5, typical: 0}
    A1Cresult: {values: [None, Norm, ">7", ">8"]}
    insulin: {values: ["No", Down, Steady, Up]}
    diabetesMed: {values: ["No", "Yes"]}
    discharge_disposition_id:
      values: {home: [1], home_care: [6], nursing: [3], rehabilitation: [22], transferred: [2, 5]}
      other: true
encoder: table
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds: 3
sites: 3
