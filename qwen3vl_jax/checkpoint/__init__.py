"""Finding a checkpoint, reading its tensors and putting them on devices."""
