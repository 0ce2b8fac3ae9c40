"""The user's controller, kept in the loop: its copies, its constants, the learned correction, and the search for both."""
