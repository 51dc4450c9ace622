"""What an `Interpolant` holds, and how it is read, integrated and stored."""
