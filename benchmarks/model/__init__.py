"""The accuracy and the losses of the dynamics model."""
