# Death within six months of a stroke, from what was known at randomisation in the International Stroke
# Trial. Three countries are the sites, and the trial's six years are the rounds. Switzerland had no
# patients in the first two, and releases all the same.
name: stroke_trial
data:
  source: stroke_trial
  label: OCCODE
  labels: {alive: [2, 3, 4], dead: [1]}  # 0 and 9 mean that the outcome is unknown
  site_column: COUNTRY
  round_column: RDATE
  round_pattern: '-(\d\d)$'  # The months are in Polish, as in sty-91.
  columns:  # The file's later columns are follow-up, and would give the outcome away.
    AGE: {min: 16, max: 100, typical: 70}
    RSBP: {min: 70, max: 300, typical: 160}  # systolic blood pressure
    RDELAY: {min: 0, max: 48}  # hours since the stroke
    RCONSC: {values: [F, D, U]}  # fully alert, drowsy, unconscious
    SEX: {values: [F, M]}
    RATRIAL: {values: [N, Y]}  # atrial fibrillation
    RVISINF: {values: [N, Y]}  # infarct visible on CT
    STYPE: {values: [TACS, PACS, LACS, POCS, OTH]}
    RDEF1: &deficit {values: [N, Y, C]}  # C: cannot be assessed
    RDEF2: *deficit
    RDEF3: *deficit
    RDEF4: *deficit
    RDEF5: *deficit
    RDEF6: *deficit
    RDEF7: *deficit
    RDEF8: *deficit
encoder: table
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds:
  - values: [91]
  - values: [92]
  - values: [93]
  - values: [94]
  - values: [95]
  - values: [96]
sites:
  - {name: uk, values: [UK]}
  - {name: italy, values: [ITAL]}
  - {name: switzerland, values: [SWIT]}
