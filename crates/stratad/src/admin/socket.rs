//! The admin socket's file: for its owner and group only, taken over when stale and never when live.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::{UnixListener, UnixSocket, UnixStream};

/// Dropping it removes the file. Do that before the listener closes, or it could be a successor's.
pub struct SocketFile(PathBuf);

impl SocketFile {
    pub async fn bind(path: &Path) -> io::Result<(Self, UnixListener)> {
        let path = std::path::absolute(path)?;
        let _turn = lock(path.parent().unwrap_or(&path)).await;
        if let Ok(found) = fs::symlink_metadata(&path) {
            if !found.file_type().is_socket() {
                return Err(io::Error::other("a file that is no socket is in the way"));
            }
            match UnixStream::connect(&path).await {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(&path)?,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => return Err(io::Error::other("another stratad is using it")),
            }
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(&path)?;
        let file = Self(path);
        // Nobody can connect before `listen`, so the umask's mode is never in force.
        fs::set_permissions(&file.0, Permissions::from_mode(0o660))?;
        Ok((file, socket.listen(1024)?))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _already_gone = fs::remove_file(&self.0);
    }
}

/// Keeps two starting daemons from both finding a socket stale. They hold it for an instant, so a longer holder is some
/// other program, and is not waited for.
async fn lock(folder: &Path) -> Option<File> {
    let folder = File::open(folder).ok()?;
    for _ in 0..100 {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(10)).await,
            _ => break,
        }
    }
    Some(folder)
}
