//! `files` from archives, HTTP and S3.
