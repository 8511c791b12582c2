# The stroke trial with all its 36 countries as sites, from 6,257 patients in the UK to 2 in France. The six
# years are the rounds. A secure sum lets the countries pay for noise once a year, and not once each.
# To see whether joining pays for one of them: dpvger compare stroke_countries --site poland
name: stroke_countries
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
encoder: curves
privacy: {epsilon: 1.0, delta: 1.0e-6}
aggregation: {kind: secure, colluders: 1, every: 1}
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
  - {name: poland, values: [POLA]}
  - {name: netherlands, values: [NETH]}
  - {name: sweden, values: [SWED]}
  - {name: australia, values: [AUSL]}
  - {name: argentina, values: [ARGE]}
  - {name: norway, values: [NORW]}
  - {name: spain, values: [SPAI]}
  - {name: czechia, values: [CZEC]}
  - {name: new_zealand, values: [NEW]}
  - {name: portugal, values: [PORT]}
  - {name: belgium, values: [BELG]}
  - {name: turkey, values: [TURK]}
  - {name: austria, values: [AUST]}
  - {name: india, values: [INDI]}
  - {name: greece, values: [GREE]}
  - {name: singapore, values: [SING]}
  - {name: usa, values: [USA]}
  - {name: canada, values: [CANA]}
  - {name: hong_kong, values: [HONG]}
  - {name: israel, values: [ISRA]}
  - {name: hungary, values: [HUNG]}
  - {name: slovakia, values: [SLOK]}
  - {name: finland, values: [FINL]}
  - {name: brazil, values: [BRAS]}
  - {name: south_africa, values: [SOUT]}
  - {name: chile, values: [CHIL]}
  - {name: ireland, values: [EIRE]}
  - {name: slovenia, values: [SLOV]}
  - {name: denmark, values: [DENM]}
  - {name: sri_lanka, values: [SRI]}
  - {name: romania, values: [ROMA]}
  - {name: japan, values: [JAPA]}
  - {name: france, values: [FRAN]}
