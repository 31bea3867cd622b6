"""What Staffel needs of the operating system: permissions, locks, atomic writes and processes."""
