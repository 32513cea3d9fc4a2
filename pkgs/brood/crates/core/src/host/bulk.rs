//! The threads that take the handling of many bytes off the core's thread.
//!
//! The core and the adapters are right only on one thread: they check a quota or a name and then act on it, with no
//! lock between. So what comes here must be work on bytes alone, such as TLS, or copying between a socket and a
//! [`crate::vm::tasks::GuestTask`]. It must not look at or change anything else of the core's.
//!
//! Waking another thread costs a short request more than it saves. So work begins where it is, and moves once its
//! [`Flow`] has proved to be heavy.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{SetOnce, oneshot};
use tokio_util::task::AbortOnDropHandle;

/// The core's thread still passes each piece on, and could not keep more than these busy.
const MAX_THREADS: usize = 8;
/// A flow is heavy once it has had this many bytes in large pieces. So no number of short requests makes it heavy.
const HEAVY_BYTES: usize = 1 << 20;
const LARGE_PIECE: usize = 4 << 10;

/// It ends when its last copy is dropped.
#[derive(Clone)]
pub struct BulkThread {
    runtime: Handle,
    _keep_running: Arc<oneshot::Sender<()>>,
}

impl BulkThread {
    fn start(name: String) -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (keep_running, dropped) = oneshot::channel();
        let thread = Self { runtime: runtime.handle().clone(), _keep_running: Arc::new(keep_running) };
        std::thread::Builder::new().name(name).spawn(move || runtime.block_on(dropped))?;
        Ok(thread)
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.runtime.spawn(work))
    }

    async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        // The thread lasts as long as `self`, and only we could cancel the task. So an error is a panic.
        self.spawn(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

/// By default there are none, and all work stays where it is.
#[derive(Clone, Default)]
pub struct BulkThreads {
    threads: Arc<[BulkThread]>,
    turns: Arc<AtomicUsize>,
}

impl BulkThreads {
    /// Starts one for each CPU but the core's. Only the CPUs that the process's affinity and quota allow are counted.
    pub fn for_spare_cpus() -> std::io::Result<Self> {
        let cpus = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self::start(MAX_THREADS.min(cpus - 1))
    }

    pub fn start(count: usize) -> std::io::Result<Self> {
        let threads = (0..count).map(|index| BulkThread::start(format!("bulk{index}")));
        Ok(Self { threads: threads.collect::<Result<_, _>>()?, turns: Arc::default() })
    }

    /// Returns each thread in turn.
    pub fn pick(&self) -> Option<&BulkThread> {
        let index = self.turns.fetch_add(1, Relaxed).checked_rem(self.threads.len())?;
        Some(&self.threads[index])
    }

    /// Runs work that is heavy from its start. Dropping the future ends the work.
    pub async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        match self.pick() {
            Some(thread) => thread.run(work).await,
            None => work.await,
        }
    }

    pub fn new_flow(&self) -> Flow {
        Flow { threads: self.clone(), ..Flow::default() }
    }
}

/// The bytes of one connection. It gets a thread when it becomes heavy, and keeps that.
#[derive(Default)]
pub struct Flow {
    threads: BulkThreads,
    bytes: AtomicUsize,
    thread: SetOnce<BulkThread>,
}

impl Flow {
    /// Counts one read or write.
    pub fn count(&self, bytes: usize) {
        if bytes < LARGE_PIECE || self.thread.initialized() {
            return;
        }
        let total = self.bytes.fetch_add(bytes, Relaxed) + bytes;
        if total >= HEAVY_BYTES
            && let Some(thread) = self.threads.pick()
        {
            let _ = self.thread.set(thread.clone());
        }
    }

    pub fn thread(&self) -> Option<&BulkThread> {
        self.thread.get()
    }

    /// Runs `work` here until the flow is heavy, and the rest of it on the flow's thread. Dropping the future ends the work.
    pub async fn carry<T: Send + 'static>(
        self: Arc<Self>,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let mut work = Box::pin(work);
        let thread = tokio::select! {
            biased;
            thread = self.thread.wait() => thread,
            output = &mut work => return output,
        };
        thread.run(work).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::thread::{ThreadId, current};
    use tokio::sync::mpsc;
    use tokio::task::JoinHandle;

    /// Carries work that answers each question with the thread that it is on.
    fn carry_on(flow: &Arc<Flow>) -> (mpsc::Sender<oneshot::Sender<ThreadId>>, JoinHandle<()>) {
        let (asker, mut questions) = mpsc::channel::<oneshot::Sender<_>>(1);
        let work = async move {
            while let Some(question) = questions.recv().await {
                question.send(current().id()).unwrap();
            }
        };
        (asker, tokio::spawn(flow.clone().carry(work)))
    }

    async fn thread_of(work: &mpsc::Sender<oneshot::Sender<ThreadId>>) -> ThreadId {
        let (question, answer) = oneshot::channel();
        work.send(question).await.unwrap();
        answer.await.unwrap()
    }

    #[tokio::test]
    async fn work_moves_only_after_many_large_pieces_and_ends_with_its_owner() {
        let flow = Arc::new(BulkThreads::start(1).unwrap().new_flow());
        let (work, owner) = carry_on(&flow);
        (0..10_000).for_each(|_| flow.count(LARGE_PIECE - 1));
        flow.count(HEAVY_BYTES - 1);
        assert_eq!(thread_of(&work).await, current().id());
        flow.count(LARGE_PIECE);
        assert_ne!(thread_of(&work).await, current().id());
        owner.abort();
        work.closed().await;
    }

    #[tokio::test]
    async fn heavy_flows_spread_over_the_threads() {
        let threads = BulkThreads::start(2).unwrap();
        let flows = [(); 2].map(|()| Arc::new(threads.new_flow()));
        flows.iter().for_each(|flow| flow.count(HEAVY_BYTES));
        let [(first, _), (second, _)] = flows.each_ref().map(carry_on);
        assert_ne!(thread_of(&first).await, thread_of(&second).await);
    }

    #[tokio::test]
    async fn with_no_spare_cpu_nothing_moves() {
        let threads = BulkThreads::start(0).unwrap();
        let flow = Arc::new(threads.new_flow());
        flow.count(HEAVY_BYTES);
        assert_eq!(thread_of(&carry_on(&flow).0).await, current().id());
        assert_eq!(threads.run(async { current().id() }).await, current().id());
    }
}
