//! Tasks in containers, on a real engine.
