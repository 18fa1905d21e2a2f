//! What is written is read back, once and in order, by a reader that follows along.

use neap_logs::{LONGEST_LINE, Log, Position, Rotation, Writer, read};
use neap_spec::{RunId, Stream, Time};

struct Fixture {
    writer: Writer,
    log: Log,
    position: Position,
    directory: tempfile::TempDir,
}

impl Fixture {
    fn new(file_bytes: u64, files: u32) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let log = Log::new(directory.path(), RunId(1), 1);
        let position = Position::default();
        Self {
            writer: Writer::new(log.clone(), Rotation { file_bytes, files }, position),
            log,
            position,
            directory,
        }
    }

    fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.writer.append(Stream::Stdout, Time(1), bytes.as_ref());
        self.writer.flush().unwrap();
    }

    fn read_on(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let chunks @ [_, ..] = read(&self.log, self.position).unwrap().as_slice() {
            for (chunk, position) in chunks {
                assert!(position.ordinal() > self.position.ordinal());
                self.position = *position;
                bytes.extend(&chunk.bytes);
            }
        }
        bytes
    }
}

#[test]
fn any_bytes_survive_rotation_while_they_are_followed() {
    let (mut log, mut random) = (Fixture::new(4096, 10_000), fastrand::Rng::with_seed(7));
    let (mut written, mut seen) = (Vec::new(), Vec::new());
    for _ in 0..2000 {
        let bytes: Vec<_> = (0..random.usize(..3000)).map(|_| random.u8(..)).collect();
        log.write(&bytes);
        written.extend(bytes);
        if random.u8(..8) == 0 {
            seen.extend(log.read_on());
        }
    }
    seen.extend(log.read_on());
    assert!(seen == written);
    assert!(std::fs::read_dir(log.directory.path().join("r1")).unwrap().count() > 100);
}

#[test]
fn a_flood_keeps_its_beginning_and_its_end_and_says_so() {
    let mut log = Fixture::new(1, 3);
    (0..10).for_each(|line| log.write(format!("{line}\n")));
    let expected = "0\n[neap: the log passed its size limit; 7 of its files are dropped here]\n8\n9\n";
    assert_eq!(String::from_utf8(log.read_on()).unwrap(), expected);
}

#[test]
fn only_a_line_beyond_the_limit_is_cut_and_marked() {
    for piece in [1000, LONGEST_LINE, 1 << 20] {
        let mut log = Fixture::new(1 << 30, 2);
        let longest = "a".repeat(LONGEST_LINE);
        format!("{longest}\n{longest}{longest}b\nnext\n")
            .as_bytes()
            .chunks(piece)
            .for_each(|piece| log.write(piece));
        assert!(
            log.read_on() == format!("{longest}\n{longest} [neap: line cut at 256 KiB]\nnext\n").as_bytes()
        );
    }
}

#[test]
fn a_torn_frame_is_not_read_until_it_is_whole() {
    let mut log = Fixture::new(1 << 30, 2);
    log.write("one\n");
    log.write("two\n");
    let file = log.directory.path().join("r1/1.0");
    let whole = std::fs::read(&file).unwrap();
    std::fs::write(&file, &whole[..whole.len() - 1]).unwrap();
    assert_eq!(log.read_on(), b"one\n");
    std::fs::write(&file, [whole, vec![0; 100]].concat()).unwrap();
    assert_eq!(log.read_on(), b"two\n");
}
