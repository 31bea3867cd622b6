"""The launcher's side of Staffel's own trainer."""
