//! The service manager's protocol, as in sd_notify(3).

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use strata_core::terminal::printable;

use super::machine::Notice;
use crate::outbox::Outbox;

const EXTENSION: Duration = Duration::from_secs(30);
/// systemd drops a message of more than 4,096 bytes.
const STATUS_CHARS: usize = 500;

pub struct Notifier {
    outbox: Option<Outbox<String>>,
    status: String,
    watchdog: Option<Every>,
    extension: Every,
}

impl Notifier {
    pub fn from_environment() -> Self {
        let outbox = std::env::var_os("NOTIFY_SOCKET").and_then(|name| {
            connect(name.as_bytes()).inspect_err(|error| tracing::warn!("cannot use NOTIFY_SOCKET: {error}")).ok()
        });
        let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
        let ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let watchdog =
            number("WATCHDOG_USEC").filter(|_| ours).map(|limit| Every::new(Duration::from_micros(limit / 4)));
        Self { outbox, status: String::new(), watchdog, extension: Every::new(Duration::from_secs(1)) }
    }

    pub fn notice(&self, notice: Notice) {
        let now = clock_gettime(ClockId::Monotonic);
        self.send(match notice {
            Notice::Ready => "READY=1".into(),
            Notice::Reloading => format!("RELOADING=1\nMONOTONIC_USEC={}", now.tv_sec * 1_000_000 + now.tv_nsec / 1000),
            Notice::Stopping => "STOPPING=1".into(),
        });
    }

    pub fn status(&mut self, status: String) {
        if status != self.status {
            self.send(format!("STATUS={}", printable(&status, &[]).chars().take(STATUS_CHARS).collect::<String>()));
            self.status = status;
        }
    }

    /// Says that the supervisor lives. It may ask for more time because every step of a load has its own deadline.
    pub fn tick(&mut self, owes_ready: bool) {
        if self.watchdog.as_mut().is_some_and(Every::due) {
            self.send("WATCHDOG=1".into());
        }
        if owes_ready && self.extension.due() {
            self.send(format!("EXTEND_TIMEOUT_USEC={}", EXTENSION.as_micros()));
        }
    }

    pub fn flush(&self) {
        self.outbox.iter().for_each(Outbox::flush);
    }

    fn send(&self, message: String) {
        if let Some(outbox) = &self.outbox {
            outbox.send(message);
        }
    }
}

fn connect(name: &[u8]) -> io::Result<Outbox<String>> {
    let address = match name.strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(OsStr::from_bytes(name))?,
    };
    let socket = UnixDatagram::unbound()?;
    Ok(Outbox::spawn(move |message: String| {
        let _nobody_listens = socket.send_to_addr(message.as_bytes(), &address);
    }))
}

struct Every {
    period: Duration,
    next: Instant,
}

impl Every {
    fn new(period: Duration) -> Self {
        Self { period, next: Instant::now() }
    }

    fn due(&mut self) -> bool {
        let due = Instant::now() >= self.next;
        if due {
            self.next = Instant::now() + self.period;
        }
        due
    }
}
