# Time to death in the stroke trial, to six months, with a curve for each level of consciousness. Its 36
# countries are the sites and its six years the rounds. See the curves with: dpvger explain runs/stroke_survival
name: stroke_survival
data:
  source: stroke_trial
  outcome: {kind: survival, time: TD, event: DIED, horizon: 180, group: RCONSC}
  site_column: COUNTRY
  round_column: RDATE
  round_pattern: '-(\d\d)$'  # The months are in Polish, as in sty-91.
  columns:  # All were known at randomisation.
    AGE: {min: 16, max: 100, typical: 70, step: 10}
    RSBP: {min: 70, max: 300, typical: 160}  # systolic blood pressure
    RCONSC: {values: {alert: [F], drowsy: [D], unconscious: [U]}}
    SEX: {values: [F, M]}
    RATRIAL: {values: [N, Y]}  # atrial fibrillation
    RVISINF: {values: [N, Y]}  # infarct visible on CT
    STYPE: {values: [PACS, TACS, LACS, POCS, OTH]}
    RDEF3: &deficit {values: [N, Y, C]}  # leg or foot; C: cannot be assessed
    RDEF5: *deficit  # hemianopia
    RDEF6: *deficit  # visuospatial disorder
    RXASP: {values: [N, Y]}  # allocated to aspirin
encoder: curves
privacy: {epsilon: 1.0, delta: 1.0e-6}
aggregation: {kind: secure, colluders: 1}
rounds: [{values: [91]}, {values: [92]}, {values: [93]}, {values: [94]}, {values: [95]}, {values: [96]}]
sites: [
  UK, ITAL, SWIT, POLA, NETH, SWED, AUSL, ARGE, NORW, SPAI, CZEC, NEW, PORT, BELG, TURK, AUST, INDI, GREE,
  SING, USA, CANA, HONG, ISRA, HUNG, SLOK, FINL, BRAS, SOUT, CHIL, EIRE, SLOV, DENM, SRI, ROMA, JAPA, FRAN,
]
