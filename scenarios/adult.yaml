# Whether a person earned over $50,000, from the 1994 US census. It is not clinical, but it is the table on
# which private models and generators are compared. One site gives one release, as in those comparisons.
name: adult
data:
  source: adult
  test: adult_test
  label: income
  labels: ["<=50K", ">50K"]
  missing: ["?", ""]
  columns:
    age: {min: 17, max: 90, integer: true}
    education_num: {min: 1, max: 16, integer: true}
    capital_gain: {min: 1000, max: 100000, scale: log, integer: true}  # Most are 0, which counts as the bound.
    capital_loss: {min: 0, max: 4000, integer: true}
    hours_per_week: {min: 1, max: 99, integer: true}
    workclass:
      values: [
        Private, Self-emp-not-inc, Self-emp-inc, Federal-gov, Local-gov, State-gov, Without-pay, Never-worked,
      ]
    marital_status:
      values: [
        Married-civ-spouse, Divorced, Never-married, Separated, Widowed, Married-spouse-absent,
        Married-AF-spouse,
      ]
    occupation:
      values: [
        Tech-support, Craft-repair, Other-service, Sales, Exec-managerial, Prof-specialty, Handlers-cleaners,
        Machine-op-inspct, Adm-clerical, Farming-fishing, Transport-moving, Priv-house-serv, Protective-serv,
        Armed-Forces,
      ]
    relationship: {values: [Wife, Own-child, Husband, Not-in-family, Other-relative, Unmarried]}
    race: {values: [White, Asian-Pac-Islander, Amer-Indian-Eskimo, Other, Black]}
    sex: {values: [Female, Male]}
encoder: curves
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds: 1
sites: 1
