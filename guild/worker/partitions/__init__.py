"""What goes on inside a leased partition: its inbox, its instances, their turns and their commits."""
