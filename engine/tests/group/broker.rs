//! A coordinator with a clock, a catalog and a log around it. Checks on every call that no request is answered
//! twice, and on every restart that the log and the snapshot rebuild the same state.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrun_engine::group::*;
use uuid::Uuid;

pub const GROUP: &str = "billing";

#[derive(Default)]
pub struct Catalog {
    topics: BTreeMap<String, (Uuid, u32)>,
    created: u128,
}

impl Topics for Catalog {
    fn by_name(&self, name: &str) -> Option<TopicView<'_>> {
        self.all().find(|topic| topic.name == name)
    }

    fn by_id(&self, id: Uuid) -> Option<TopicView<'_>> {
        self.all().find(|topic| topic.id == id)
    }

    fn all(&self) -> Box<dyn Iterator<Item = TopicView<'_>> + '_> {
        Box::new(self.topics.iter().map(|(name, &(id, partitions))| TopicView { name, id, partitions }))
    }
}

pub struct Broker {
    coordinator: Coordinator,
    pub catalog: Catalog,
    pub now: Time,
    pub log: Vec<Vec<u8>>,
    requests: u64,
    pub unanswered: BTreeSet<RequestId>,
    answers: BTreeMap<RequestId, Answer>,
}

impl Broker {
    /// Starts with the topic `orders`, of six partitions.
    pub fn start() -> Self {
        let mut broker = Self {
            coordinator: Coordinator::new(Settings::default(), 1),
            catalog: Catalog::default(),
            now: Time(1_800_000_000_000),
            log: Vec::new(),
            requests: 0,
            unanswered: BTreeSet::new(),
            answers: BTreeMap::new(),
        };
        broker.set_topic("orders", 6);
        broker
    }

    fn run(&mut self, call: impl FnOnce(&mut Coordinator, Time, &dyn Topics, &mut Vec<Effect>)) {
        let mut effects = Vec::new();
        call(&mut self.coordinator, self.now, &self.catalog, &mut effects);
        for effect in effects {
            match effect {
                Effect::Persist(record) => self.log.push(postcard::to_stdvec(&record).unwrap()),
                Effect::Reply(id, answer) => {
                    assert!(self.unanswered.remove(&id), "{id:?} was answered twice");
                    self.answers.insert(id, answer);
                }
            }
        }
    }

    pub fn request(&mut self, request: Request) -> RequestId {
        self.requests += 1;
        let id = RequestId(self.requests);
        self.unanswered.insert(id);
        self.run(|coordinator, now, topics, out| coordinator.handle(now, topics, id, request, out));
        id
    }

    pub fn send(&mut self, action: impl IntoAction) -> RequestId {
        self.request(Request::Group(GROUP.into(), action.into_action()))
    }

    pub fn answer(&mut self, id: RequestId) -> Option<Answer> {
        self.answers.remove(&id)
    }

    #[track_caller]
    pub fn ask(&mut self, action: impl IntoAction) -> Answer {
        let id = self.send(action);
        self.answer(id).expect("an answer at once")
    }

    /// Also checks that nothing was stored.
    #[track_caller]
    pub fn refusal(&mut self, action: impl IntoAction) -> Refusal {
        let stored = self.log.len();
        let refusal = match self.ask(action) {
            Answer::Refused(refusal) => refusal,
            Answer::Outcomes(outcomes) => outcomes[0].clone().unwrap_err(),
            other => panic!("not refused: {other:?}"),
        };
        assert_eq!(self.log.len(), stored, "{refusal:?} changed something");
        refusal
    }

    #[track_caller]
    pub fn describe(&mut self) -> Description {
        let Answer::Description(description) = self.ask(Action::Describe) else { panic!("no such group") };
        *description
    }

    #[track_caller]
    pub fn state(&mut self) -> State {
        self.describe().summary.state
    }

    /// Wakes the coordinator only when it has asked to be woken.
    pub fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(deadline) = self.coordinator.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            self.run(Coordinator::expire);
            assert!(self.coordinator.deadline().is_none_or(|next| next > self.now), "the coordinator spins");
        }
        self.now = end;
    }

    pub fn pass_seconds(&mut self, seconds: u64) {
        self.pass(Duration::from_secs(seconds));
    }

    pub fn set_topic(&mut self, name: &str, partitions: u32) {
        self.catalog.created += 1;
        self.catalog.topics.entry(name.into()).or_insert((Uuid::from_u128(self.catalog.created), 0)).1 = partitions;
        self.run(Coordinator::topics_changed);
    }

    pub fn delete_topic(&mut self, name: &str) {
        self.delete_topic_unannounced(name);
        self.run(Coordinator::topics_changed);
    }

    pub fn delete_topic_unannounced(&mut self, name: &str) {
        self.catalog.topics.remove(name);
    }

    pub fn partitions(&self, name: &str) -> Vec<Partition> {
        let of = |t: TopicView| (0..t.partitions as i32).map(|index| Partition { topic: t.id, index }).collect();
        self.catalog.by_name(name).map(of).unwrap_or_default()
    }

    /// Appends a snapshot, applying it as it goes, and drops the first `dropped` of the older records.
    pub fn compact(&mut self, dropped: usize) {
        let snapshot: Vec<_> = self.coordinator.snapshot().collect();
        self.log.drain(..dropped);
        self.log.extend(snapshot.iter().map(|record| postcard::to_stdvec(record).unwrap()));
        for record in &snapshot {
            self.coordinator.apply(record.clone());
            assert!(self.coordinator.snapshot().eq(snapshot.iter().cloned()), "{record:?} changed the state");
        }
    }

    pub fn restart(&mut self) {
        let mut restarted = Coordinator::new(Settings::default(), self.requests);
        self.log.iter().for_each(|bytes| restarted.apply(postcard::from_bytes(bytes).unwrap()));
        assert_eq!(restarted.snapshot().collect::<Vec<_>>(), self.coordinator.snapshot().collect::<Vec<_>>());
        self.coordinator = restarted;
        self.unanswered.clear();
        self.run(Coordinator::resume);
    }

    pub fn has_deadline(&self) -> bool {
        self.coordinator.deadline().is_some()
    }
}

pub trait IntoAction {
    fn into_action(self) -> Action;
}

macro_rules! actions {
    ($($type:ty => $wrap:expr),*) => {$(
        impl IntoAction for $type {
            fn into_action(self) -> Action {
                $wrap(self.into())
            }
        }
    )*};
}

actions!(
    Action => std::convert::identity,
    Join => Action::Join,
    SyncRequest => Action::Sync,
    ConsumerHeartbeat => Action::ConsumerHeartbeat,
    Commit => Action::Commit
);
