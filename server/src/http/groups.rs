//! `/api/groups`: each group's commits, set beside the logs that they are in.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use millrun_engine::Stopped;
use millrun_engine::access::{Action::See, Caller, Resource};
use millrun_engine::catalog::Catalog;
use millrun_engine::group::{Action, Answer, Description, Name, Request};
use rustc_hash::FxHashSet;

use super::lag::Place;
use super::report::{Backlog, Group, GroupDetail, Lag, Member};
use super::{Refusal, Reply, Site};

/// A group, with the partitions that it has committed in or holds, by topic.
pub(super) struct Standing {
    pub group: Description,
    pub topics: BTreeMap<Name, BTreeMap<i32, Place>>,
}

impl Standing {
    fn new(catalog: &Catalog, group: Description) -> Self {
        let committed = group.offsets.iter().flat_map(|topic| {
            let offsets = topic.partitions.iter();
            offsets.filter_map(|(index, at)| Some((topic.id, *index, None, Some(at.as_ref()?.offset.try_into().ok()?))))
        });
        let held = group.members.iter().flat_map(|member| {
            let topics = member.assigned.iter();
            topics.flat_map(|topic| {
                topic.partitions.iter().map(|&index| (topic.id, index, Some(&member.profile.id), None))
            })
        });
        let mut topics = BTreeMap::<Name, BTreeMap<i32, Place>>::new();
        for (id, index, member, committed) in committed.chain(held) {
            let Some(topic) = catalog.topic_by_id(id) else { continue };
            let Some(log) = topic.log(index) else { continue };
            let place = topics.entry(topic.name.clone()).or_default().entry(index);
            place.or_insert(Place { log, member: None, committed, bounds: None }).member = member.cloned();
        }
        Self { group, topics }
    }

    fn places(&self) -> impl Iterator<Item = &Place> + Clone {
        self.topics.values().flat_map(BTreeMap::values)
    }

    pub fn name(&self) -> &str {
        &self.group.summary.group
    }

    fn summary(&self, site: &Site) -> Group {
        let (summary, rates) = (&self.group.summary, site.rates());
        let backlog = |place: &Place| {
            Backlog::new(place.lag(), None, rates.produced(place.log), rates.consumed(&summary.group, place.log))
        };
        let Backlog { lag, produce_rate, consume_rate, recovery_seconds, .. } =
            Backlog::sum(self.places().map(backlog));
        Group {
            name: summary.group.to_string(),
            protocol: summary.kind.as_str().into(),
            state: summary.state.as_str().into(),
            consumers: self.group.members.len(),
            topics: self.topics.keys().map(Name::to_string).collect(),
            lag,
            produce_rate,
            consume_rate,
            recovery_seconds,
        }
    }
}

/// The logs are looked at after the commits, so that no commit seems to be past its log's end.
pub(super) async fn standings(
    site: &Site,
    caller: &Caller,
    mut groups: Vec<Description>,
) -> Result<Vec<Standing>, Stopped> {
    let catalog = site.engine().catalog();
    groups.retain(|group| caller.may(See, Resource::Group(&group.summary.group)));
    let mut standings: Vec<_> = groups.into_iter().map(|group| Standing::new(&catalog, group)).collect();
    standings.iter_mut().for_each(|it| it.topics.retain(|topic, _| caller.may(See, Resource::Topic(topic))));
    let logs: FxHashSet<_> = standings.iter().flat_map(Standing::places).map(|place| place.log).collect();
    let statuses = site.statuses(logs.into_iter().collect()).await?;
    for place in standings.iter_mut().flat_map(|standing| standing.topics.values_mut()).flat_map(BTreeMap::values_mut) {
        place.bounds = statuses.get(&place.log).map(|status| status.bounds);
    }
    Ok(standings)
}

/// One for each group and topic.
pub(super) async fn rows(site: &Site, standings: &[Standing]) -> Result<Vec<Lag>, Stopped> {
    let ages = site.ages(standings.iter().flat_map(Standing::places).filter_map(Place::first_unread).collect()).await?;
    let rates = site.rates();
    let row = |group: &Name, topic: &Name, places: &BTreeMap<i32, Place>| {
        let by_partition = Vec::from_iter(places.iter().map(|(&partition, place)| {
            place.row(partition, &ages, rates.produced(place.log), rates.consumed(group, place.log))
        }));
        Lag {
            kind: "group".into(),
            name: group.to_string(),
            source: topic.to_string(),
            consumers: places.values().filter_map(|place| place.member.as_ref()).collect::<FxHashSet<_>>().len(),
            backlog: Backlog::sum(by_partition.iter().map(|partition| partition.backlog)),
            feed: None,
            by_partition,
        }
    };
    let mut rows = Vec::new();
    for Standing { group, topics } in standings {
        rows.extend(topics.iter().map(|(topic, places)| row(&group.summary.group, topic, places)));
    }
    Ok(rows)
}

pub(super) async fn list(State(site): State<Arc<Site>>, Extension(caller): Extension<Caller>) -> Reply<Vec<Group>> {
    Ok(Json(standings(&site, &caller, site.groups().await?).await?.iter().map(|it| it.summary(&site)).collect()))
}

pub(super) async fn show(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<GroupDetail> {
    let Answer::Description(group) =
        site.engine().ask_group(Request::Group(name.as_str().into(), Action::Describe)).await?
    else {
        return Err(Refusal::no_such("group", &name));
    };
    let standings = standings(&site, &caller, vec![*group]).await?;
    let (by_topic, standing) = (rows(&site, &standings).await?, &standings[0]);
    let members = standing.group.members.iter().map(|member| Member {
        id: member.profile.id.to_string(),
        instance: member.profile.instance.as_ref().map(Name::to_string),
        client: member.profile.client.id.to_string(),
        host: member.profile.client.host.to_string(),
        partitions: member.assigned.iter().map(|topic| topic.partitions.len()).sum(),
    });
    let assignor = standing.group.assignor.to_string();
    Ok(Json(GroupDetail { group: standing.summary(&site), assignor, members: members.collect(), by_topic }))
}
