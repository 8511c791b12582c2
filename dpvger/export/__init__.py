"""A model as one ONNX file. An encoder never changes its output, so each is written out once more here."""
