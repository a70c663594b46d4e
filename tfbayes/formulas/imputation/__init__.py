"""Modelling the predictors that have missing values, jointly with the response."""
