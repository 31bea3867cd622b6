"""Works out what `staffel status` shows."""
