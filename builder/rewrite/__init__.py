"""A model on its way to TensorRT: the choice of fusions, and each form that the model takes."""
