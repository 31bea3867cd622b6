"""Builds the report's charts, in the form that plotly.js takes."""
