"""From footage to tracks of people."""
