"""What training minimises, for each kind of head. All of it has fixed shapes, and reads nothing back to the host."""
