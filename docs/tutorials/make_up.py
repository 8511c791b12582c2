"""Writes the tutorials' admissions.csv and dialysis.csv. Every patient in them is made up."""

from pathlib import Path

import numpy as np
import pandas as pd

STAYS = 4000

random = np.random.default_rng(0)
age = random.normal(68, 14, STAYS).clip(18, 103).round()
days, earlier = random.geometric(0.2, STAYS), random.poisson(0.8, STAYS)
ward = random.choice(["medicine", "surgery", "cardiology", "oncology"], STAYS, p=[0.45, 0.3, 0.2, 0.05])
risk = 0.05 * (age - 68) + 0.1 * days + 0.8 * earlier - 0.9 * (ward == "surgery") - 2.2
outcome = np.where(random.logistic(size=STAYS) < risk, "readmitted", "home")
stays = {
    "patient": random.integers(10000, 22000, STAYS),
    "age": np.where(random.random(STAYS) < 0.02, "?", age.astype(int).astype(str)),
    "ward": ward,
    "days": days,
    "earlier_stays": earlier,
    "outcome": np.where(random.random(STAYS) < 0.005, "transferred", outcome),
}
pd.DataFrame(stays).to_csv(Path(__file__).with_name("admissions.csv"), index=False)

PATIENTS = 4000

age = random.normal(64, 13, PATIENTS).clip(18, 95).round()
diabetes, catheter = random.random((2, PATIENTS)) < 0.4
log_hazard = 0.04 * (age - 64) + np.log(1.5) * diabetes + np.log(2) * catheter
death = 75 * random.exponential(np.exp(-log_hazard))
last_seen = random.uniform(6, 84, PATIENTS)
patients = {
    "age": age.astype(int),
    "diabetes": np.where(diabetes, "yes", "no"),
    "access": np.where(catheter, "catheter", "fistula"),
    "months": np.where(random.random(PATIENTS) < 0.001, -1, np.minimum(death, last_seen).round(1)),
    "died": (death < last_seen).astype(int),
}
pd.DataFrame(patients).to_csv(Path(__file__).with_name("dialysis.csv"), index=False)
