"""What every family must do, with each kind of media that it takes. tests/tiny lists the models."""
