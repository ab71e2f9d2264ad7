//! What the process tells its service manager, and when it exits, as a pure function of its engines' lives.

use super::machine::Summary;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    Ready,
    Reloading,
    Stopping,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Announcer {
    /// The first `READY=1` has been sent.
    announced: bool,
    reloading: bool,
    stopping: bool,
}

impl Announcer {
    /// The process has been asked to stop.
    pub fn stop(&mut self) -> Option<Notice> {
        let is_first = !self.stopping;
        self.stopping = true;
        is_first.then_some(Notice::Stopping)
    }

    /// Call after every event.
    pub fn update(&mut self, engines: &[Summary]) -> Vec<Notice> {
        let mut notices = Vec::new();
        if self.stopping {
            return notices;
        }
        if !self.announced && engines.iter().all(|engine| engine.has_started) {
            self.announced = true;
            notices.push(Notice::Ready);
        }
        let reloading = engines.iter().any(|engine| engine.is_reloading);
        if self.announced && reloading != self.reloading {
            self.reloading = reloading;
            notices.push(if reloading { Notice::Reloading } else { Notice::Ready });
        }
        notices
    }

    /// The service manager is waiting for a `READY=1`.
    pub fn owes_ready(&self) -> bool {
        (!self.announced || self.reloading) && !self.stopping
    }

    /// Once every engine has ended for good, whether that was asked for.
    pub fn exit(&self, engines: &[Summary]) -> Option<bool> {
        engines.iter().all(|engine| engine.has_ended).then_some(self.stopping)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOADING: Summary = Summary { has_started: false, is_reloading: false, has_ended: false };
    const READY: Summary = Summary { has_started: true, ..LOADING };
    const RELOADING: Summary = Summary { is_reloading: true, ..READY };
    const ENDED: Summary = Summary { has_ended: true, ..READY };

    #[test]
    fn with_several_engines_the_process_waits_for_the_last() {
        let mut announcer = Announcer::default();
        assert_eq!(announcer.update(&[READY, LOADING]), []);
        assert_eq!(announcer.update(&[READY, READY]), [Notice::Ready]);
        assert_eq!(announcer.update(&[RELOADING, READY]), [Notice::Reloading]);
        assert_eq!(announcer.update(&[READY, RELOADING]), []);
        assert_eq!(announcer.update(&[READY, READY]), [Notice::Ready]);
        assert_eq!(announcer.stop(), Some(Notice::Stopping));
        assert_eq!(announcer.exit(&[ENDED, READY]), None);
        assert_eq!(announcer.exit(&[ENDED, ENDED]), Some(true));
    }
}
