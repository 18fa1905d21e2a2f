//! A frame's header: one byte for its kind, then its length and its time in microseconds, little-endian.

use neap_spec::{Stream, Time};

pub(crate) const HEADER: usize = 1 + 4 + 8;

/// `None` ends a file, and says that the log goes on in the next.
const KINDS: [(u8, Option<Stream>); 5] = [
    (b'o', Some(Stream::Stdout)),
    (b'e', Some(Stream::Stderr)),
    (b'f', Some(Stream::File)),
    (b'n', Some(Stream::Note)),
    (b'>', None),
];

pub(crate) struct Header {
    pub stream: Option<Stream>,
    pub length: usize,
    pub time: Time,
}

impl Header {
    pub fn write(&self, to: &mut Vec<u8>) {
        to.extend(KINDS.iter().find(|(_, stream)| *stream == self.stream).map(|(kind, _)| kind));
        to.extend((self.length as u32).to_le_bytes());
        to.extend(self.time.0.to_le_bytes());
    }

    /// `None` if it is cut short, or is the zeros that a power failure can leave.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.split_first()?;
        let (length, rest) = rest.split_first_chunk()?;
        Some(Self {
            stream: KINDS.iter().find(|(known, _)| known == kind)?.1,
            length: u32::from_le_bytes(*length) as usize,
            time: Time(i64::from_le_bytes(*rest.first_chunk()?)),
        })
    }
}
