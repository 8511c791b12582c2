"""Learns from features that you computed yourself: python features.py && dpvger simulate scenario.yaml

The guarantee is for one vector. It protects a record only if the vector comes from that record alone, by a
map that was fixed beforehand: no scaling, PCA or training on the private records.
"""

import numpy as np

import dpvger

random = np.random.default_rng(0)
labels = random.integers(2, size=4000)
features = random.normal(size=(4000, 16)) + labels[:, None] - 0.5  # Made up, in place of your embeddings.

study = dpvger.Study(
    name="features", data={"labels": [0, 1]}, encoder={"kind": "vectors", "length": 16, "bound": 5}
)
release = dpvger.fit_release(study, features[:3000], labels[:3000], dpvger.Budget(epsilon=1, delta=1e-6))
prediction = dpvger.train([release]).predict(features[3000:])
print("Accuracy:", np.mean(prediction.predictions == labels[3000:].astype(str)))

np.savez("features.npz", x=features, label=labels)  # For scenario.yaml. A CSV of x0, x1, ... would also do.
