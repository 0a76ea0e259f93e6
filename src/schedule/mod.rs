//! Expression + zone + instant → next instant. No I/O.
