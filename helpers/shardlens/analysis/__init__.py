"""Pure functions of the model: reasons, findings and cost."""
