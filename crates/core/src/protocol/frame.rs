//! One message on a byte stream: its length as four little-endian bytes, then its JSON.
//!
//! JSON has no NaN or infinity, so every float in a message must be finite.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Twice the largest request, whose images a job carries beside its tokens.
const MAX_BYTES: usize = 128 << 20;

/// Sends the frame in one `write_all`.
pub fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = checked(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&frame)?;
    stream.flush()
}

/// `None` when the stream ends between two frames.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<Option<T>> {
    let mut header = [0; 4];
    match stream.read_exact(&mut header[..1]) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
        other => other?,
    }
    stream.read_exact(&mut header[1..])?;
    let mut body = vec![0; checked(u32::from_le_bytes(header) as usize)?];
    stream.read_exact(&mut body)?;
    serde_json::from_slice(&body).map(Some).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

fn checked(length: usize) -> io::Result<usize> {
    if length > MAX_BYTES {
        let problem = format!("a message of {length} bytes is over the limit of {MAX_BYTES}");
        return Err(io::Error::new(ErrorKind::InvalidData, problem));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_cut_anywhere_yields_its_whole_frames_and_says_whether_it_was_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let messages: Vec<String> = (0..20).map(|n| (0..n).map(|_| random.char(..)).collect()).collect();
        let mut bytes = Vec::new();
        let mut ends = vec![0];
        for message in &messages {
            write(&mut bytes, message).unwrap();
            ends.push(bytes.len());
        }
        for cut in 0..=bytes.len() {
            let mut stream = &bytes[..cut];
            let whole = ends.iter().filter(|&&end| end <= cut).count() - 1;
            for message in &messages[..whole] {
                assert_eq!(read::<String>(&mut stream).unwrap().as_ref(), Some(message));
            }
            let rest = read::<String>(&mut stream).map_err(|error| error.kind());
            assert_eq!(rest, if ends.contains(&cut) { Ok(None) } else { Err(ErrorKind::UnexpectedEof) });
        }
    }

    #[test]
    fn stray_text_is_refused_without_waiting_for_its_length() {
        let error = read::<String>(&mut &b"hello from a library"[..]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
}
