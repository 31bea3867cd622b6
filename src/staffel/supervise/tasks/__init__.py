"""The background tasks of a job: archiving, exporting and uploading."""
