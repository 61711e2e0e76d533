"""``target="inductor"``: regions that Inductor compiles."""
