"""How a run will learn, and why: a pure function from what the user gave and what was found to one immutable value."""
