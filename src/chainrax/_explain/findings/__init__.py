"""From a tape to what `explain` tells the user."""
