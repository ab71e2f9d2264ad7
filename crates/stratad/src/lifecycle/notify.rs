//! Messages to the service manager. A thread sends them, because sending blocks while the manager's queue is full.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Once;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use strata_core::system::terminal::printable;

use super::announcer::Notice;
use crate::outbox::Outbox;

const EXTENSION_MICROSECONDS: u32 = 30_000_000;
/// systemd drops a message of more than 4,096 bytes.
const STATUS_CHARS: usize = 500;

enum Message {
    State(NotifyState<'static>),
    Reloading { at: NotifyState<'static> },
    Status(String),
}

pub struct Notifier {
    /// `None` without a service manager.
    outbox: Option<Outbox<Message>>,
    status: String,
    watchdog: Option<Every>,
    extension: Every,
}

impl Notifier {
    pub fn from_environment() -> Self {
        let outbox = std::env::var_os("NOTIFY_SOCKET").map(|socket| {
            let warning = Once::new();
            Outbox::spawn(move |message| {
                if let Err(error) = deliver(&message, socket.as_bytes()) {
                    warning.call_once(|| tracing::warn!("cannot use NOTIFY_SOCKET: {error}"));
                }
            })
        });
        let watchdog = sd_notify::watchdog_enabled().map(|limit| Every::new(limit / 4));
        Self { outbox, status: String::new(), watchdog, extension: Every::new(Duration::from_secs(1)) }
    }

    pub fn notice(&self, notice: Notice) {
        self.send(match notice {
            Notice::Ready => Message::State(NotifyState::Ready),
            Notice::Reloading => {
                Message::Reloading { at: NotifyState::monotonic_usec_now().expect("Linux has the clock") }
            }
            Notice::Stopping => Message::State(NotifyState::Stopping),
        });
    }

    pub fn status(&mut self, status: String) {
        if status != self.status {
            self.send(Message::Status(printable(&status, &[]).chars().take(STATUS_CHARS).collect()));
            self.status = status;
        }
    }

    /// Says that the daemon lives. It may ask for more time because every step of a load has its own deadline.
    pub fn tick(&mut self, owes_ready: bool) {
        if self.watchdog.as_mut().is_some_and(Every::due) {
            self.send(Message::State(NotifyState::Watchdog));
        }
        if owes_ready && self.extension.due() {
            self.send(Message::State(NotifyState::ExtendTimeoutUsec(EXTENSION_MICROSECONDS)));
        }
    }

    pub fn flush(&self) {
        if let Some(outbox) = &self.outbox {
            outbox.flush();
        }
    }

    fn send(&self, message: Message) {
        if let Some(outbox) = &self.outbox {
            outbox.send(message);
        }
    }
}

fn deliver(message: &Message, socket: &[u8]) -> io::Result<()> {
    let states = match message {
        Message::State(state) => vec![state.clone()],
        Message::Reloading { at } => vec![NotifyState::Reloading, at.clone()],
        Message::Status(text) => vec![NotifyState::Status(text)],
    };
    let Some(name) = socket.strip_prefix(b"@") else { return sd_notify::notify(&states) };
    // sd-notify cannot reach an abstract socket.
    let text: String = states.iter().map(|state| format!("{state}\n")).collect();
    UnixDatagram::unbound()?.send_to_addr(text.as_bytes(), &SocketAddr::from_abstract_name(name)?)?;
    Ok(())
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
