//! From the queue to a slot, with all that the prefix cache has for the job.

use std::time::{Duration, Instant};

use strata_kernels::PAGE_TOKENS;

use super::{Client, Scheduler, WORTHWHILE_TOKENS};
use crate::engine::prefix_cache::Restored;
use crate::protocol::engine::JobEvent;

/// Restoring takes turns with passes, each turn as long as the last pass or this.
const MIN_RESTORE_TIME: Duration = Duration::from_millis(20);

impl Scheduler {
    /// Gives the free slots to waiting jobs. One whose start another is computing keeps its place until that is done.
    pub fn admit(&mut self) {
        let mut index = 0;
        while self.running.len() < self.parallel && !self.full && index < self.queue.len() {
            // The search is not repeated while it waits.
            if self.queue[index].is_waiting && self.awaits_prefix(index) {
                index += 1;
                continue;
            }
            let sequence = &mut self.queue[index];
            sequence.hit = self.cache.find(&sequence.path, sequence.reusable());
            self.queue[index].is_waiting = self.awaits_prefix(index);
            if self.queue[index].is_waiting {
                index += 1;
                continue;
            }
            let mut sequence = self.queue.remove(index).expect("it is in the queue");
            self.cache.claim(&mut sequence.path, sequence.hit);
            sequence.is_restoring = true;
            sequence.checkpoints = if self.cache.keeps_snapshots() { sequence.anchors() } else { Vec::new() };
            sequence.forks.clear();
            self.speculator.rest();
            self.running.push(sequence);
        }
    }

    /// Whether a running job is about to compute much of a queued one's prompt. If so, it will leave that in the cache.
    fn awaits_prefix(&mut self, index: usize) -> bool {
        let waiting = &self.queue[index];
        let is_recurrent = self.pool.is_recurrent();
        if is_recurrent && !self.cache.keeps_snapshots() {
            return false;
        }
        for leader in &mut self.running {
            let computed = leader.blocks.len.max(leader.hit.len);
            if computed >= leader.prompt_tokens {
                continue;
            }
            let shared = waiting.path.shared_with(&leader.path).min(waiting.reusable());
            let mut meeting = shared - shared % PAGE_TOKENS;
            if is_recurrent {
                let is_near = |len: &usize| *len <= shared && shared - *len < WORTHWHILE_TOKENS;
                meeting = leader.checkpoints.iter().copied().filter(is_near).max().unwrap_or(shared);
            }
            if computed < meeting && waiting.hit.len + WORTHWHILE_TOKENS <= meeting {
                if is_recurrent {
                    leader.add_fork(meeting);
                }
                return true;
            }
        }
        false
    }

    pub(super) fn restore(&mut self, client: &mut impl Client) {
        let deadline = Instant::now() + self.last_pass.max(MIN_RESTORE_TIME);
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.is_restoring {
                match self.cache.restore(sequence, deadline) {
                    Restored::Done => self.start(index, client),
                    // To the watchdog, this is work too. A cancel is heard before the next step.
                    Restored::Unfinished => _ = client.should_continue(&[]),
                    Restored::NoMemory => {
                        self.preempt(self.running.len() - 1, client);
                        continue;
                    }
                }
            }
            index += 1;
        }
    }

    /// For a job that has the blocks of its hit.
    fn start(&mut self, index: usize, client: &mut impl Client) {
        let sequence = &mut self.running[index];
        sequence.is_restoring = false;
        let is_fork = sequence.hit.shared >= sequence.hit.len + WORTHWHILE_TOKENS && !sequence.path.continues_answer;
        if is_fork && self.cache.keeps_snapshots() {
            sequence.add_fork(sequence.hit.shared);
        }
        if !sequence.announced {
            sequence.announced = true;
            client.send(sequence.id, JobEvent::Started { cached_tokens: sequence.blocks.len });
            if sequence.reports_progress {
                client.send(sequence.id, JobEvent::Read { prompt_tokens: sequence.blocks.len });
            }
        }
    }
}
